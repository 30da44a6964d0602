"""The baseline servers that Tiercel is compared with."""
