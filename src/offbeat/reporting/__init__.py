"""The HTML report of one run or several. Each method adds its findings and charts through a `MethodReport`."""
