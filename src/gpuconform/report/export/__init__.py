"""JUnit XML and Allure results."""
