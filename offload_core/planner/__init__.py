"""Pure functions from sizes and times to a plan. Their aim is to spread the streamed bytes evenly over the compute."""
