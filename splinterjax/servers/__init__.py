"""What a server holds: databases, item tables, sets and the inverter."""
