"""What is known of each adapter: its name, its versions, where they lie, its pins and its errors."""
