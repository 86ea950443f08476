"""The engine that runs a pipeline's stages by a schedule, with ZeRO under each."""
