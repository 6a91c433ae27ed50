"""--imitate: a policy starts from a teacher or from recorded episodes, and then improves by reward."""
