"""Small tools that every feature uses: patching, falling back, memos and locks."""
