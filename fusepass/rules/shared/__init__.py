"""Formulas and analyses that rules of several families use. No rule is defined here."""
