"""The start-up hook that lets `load_dataset` find the name `datasys_trace`."""
