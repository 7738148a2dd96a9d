"""FlexTok and its grid twin."""
