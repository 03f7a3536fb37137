"""The probe of `resume`."""
