"""Local methods: neighbours and kernel smoothers (ESL chapters 6 and 13)."""
