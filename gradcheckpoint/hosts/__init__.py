"""One thin file for each framework that gradcheckpoint drops into."""
