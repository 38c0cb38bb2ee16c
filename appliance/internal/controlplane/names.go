//go:build linux

package controlplane

import (
	"crypto/rand"
	"encoding/hex"
)

// NewID returns the id of a new instance. All that the instance has is named after it.
func NewID() string {
	var id [8]byte
	rand.Read(id[:])
	return hex.EncodeToString(id[:])
}

// Database returns the name of the database that has an instance's objects.
func Database(id string) string { return "cluster_" + id }

// VaultDatabase returns the name of the database of an instance's own vault.
func VaultDatabase(id string) string { return Database(id) + "_vault" }

// IdentityPath returns where the appliance's vault keeps an instance's keys.
func IdentityPath(id string) string { return "clusters/" + id + "/identity" }

// VaultKeysPath returns where the appliance's vault keeps the keys of an instance's own vault.
func VaultKeysPath(id string) string { return "clusters/" + id + "/vault" }

// CertificatesPath returns where the appliance's vault keeps the certificates of an instance's Ingresses.
func CertificatesPath(id string) string { return "clusters/" + id + "/certificates" }
