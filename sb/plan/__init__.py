"""From a config and an inventory to jobs. Nothing here touches a node."""
