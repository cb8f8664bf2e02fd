"""Fitted models: prediction, the export formats and their verification."""
