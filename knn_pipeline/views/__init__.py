"""What people see: terminal output, charts, HTML pages and the web app."""
