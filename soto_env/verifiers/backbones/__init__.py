"""The networks and preprocessing that several verifiers share."""
