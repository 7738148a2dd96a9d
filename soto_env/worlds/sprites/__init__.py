"""The bundled world: a miniature of FlexTok and FlexAR that draws emoji scenes."""
