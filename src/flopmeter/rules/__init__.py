"""What each op costs, by family. A rule is a pure function from operand descriptions to Work."""
