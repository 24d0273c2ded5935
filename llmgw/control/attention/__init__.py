"""The one list of what needs attention, for `ctl status`, the dashboard, the console and the alerts."""
