"""One module for each wire format. A front end only translates."""
