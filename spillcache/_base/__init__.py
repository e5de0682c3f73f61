"""What every layer may use: errors, argument checks, facts about the machine and the reading threads."""
