"""Linear methods for classification (ESL chapter 4)."""
