"""Files for other programs, such as JUnit XML and Allure results."""
