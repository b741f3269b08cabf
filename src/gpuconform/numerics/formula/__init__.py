"""References and error budgets that follow from a formula in plain torch. See docs/methods/formulas.md."""
