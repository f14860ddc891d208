"""Reading contracts, projects, users' operations, calibrations and known failures."""
