"""What a run needs of each device, and the plan that makes it fit."""
