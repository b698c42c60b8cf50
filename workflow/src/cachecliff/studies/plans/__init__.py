"""The plans of a study: the cheapest fleet for each log, searched one family of fleets to a job."""
