"""The names of files and folders that hold keys, which neither an index nor a model is to get."""

SECRET_NAMES = (
    *(".env", ".env.*", "*.env", ".envrc", "*.tfstate", "*.tfstate.backup", "*.tfvars"),
    *(".aws", ".azure", ".gnupg", ".kube", ".ssh"),
    *(".git-credentials", ".netrc", ".npmrc", ".pgpass", ".pypirc"),
    *("id_dsa", "id_ecdsa", "id_ed25519", "id_rsa", "*.key", "*.p12", "*.pem", "*.pfx"),
    *("client_secret*.json", "credentials.json", "service?account*.json"),
    *("secrets.json", "secrets.toml", "secrets.yaml", "secrets.yml"),
)
