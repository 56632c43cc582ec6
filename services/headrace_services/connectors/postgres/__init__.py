"""The PostgreSQL sink, on asyncpg."""
