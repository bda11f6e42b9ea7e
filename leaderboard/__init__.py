"""Result records in, tables out."""
