"""The model of ``fit_gp`` on several input dimensions: independent fields, mixed into outputs."""
