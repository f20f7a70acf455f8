"""Files on a local disk or in an object store, and tables that consist of many of them."""
