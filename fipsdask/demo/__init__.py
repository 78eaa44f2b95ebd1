"""An invented study to try the command line on."""
