package api

// ConditionVaultReady is true while a cluster's own vault serves and its ExternalSecrets are synced.
const ConditionVaultReady = "VaultReady"

// The reasons of the VaultReady condition.
const (
	ReasonVaultServing = "Serving"
	ReasonVaultWaiting = "Waiting"
	ReasonVaultFailed  = "Failed"
)
