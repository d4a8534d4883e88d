"""What is not selected sends no gradient back."""
