"""Model monitoring: drift in applications, and back-tests of PDs."""
