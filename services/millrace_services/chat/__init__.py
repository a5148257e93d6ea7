"""Messages and tools to token ids and back, with a model's own template and without torch."""

from millrace_services.chat.format import ChatFormat, chat_format

__all__ = ["ChatFormat", "chat_format"]
