"""From a model that compiles wrongly to the module at fault."""
