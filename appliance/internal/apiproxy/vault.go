//go:build linux

package apiproxy

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"strings"
	"time"
)

const (
	// vaultPrefix starts every path of OpenBao's API, and none of Kubernetes'.
	vaultPrefix = "/v1/"
	// VaultLoginPath is where a pod shows its ServiceAccount token.
	VaultLoginPath = vaultPrefix + "auth/kubernetes/login"
	maxLogin       = 16 << 10
)

// Vault is a cluster's own.
type Vault interface {
	ServeVault(http.ResponseWriter, *http.Request, VaultCaller)
}

// VaultCaller is who has sent a request for the vault.
type VaultCaller struct {
	// Admin is true of a kubeconfig with that role.
	Admin bool
	// User and Groups are known unless there is a Token, which the cluster has signed and whose account may be gone.
	User   string
	Groups []string
	Token  string
}

func (p *Proxy) forVault(r *http.Request) bool {
	return p.options.Vault != nil && strings.HasPrefix(r.URL.Path, vaultPrefix)
}

// vaultToken looks where OpenBao's clients put one.
func vaultToken(w http.ResponseWriter, r *http.Request) string {
	if r.URL.Path != VaultLoginPath {
		return r.Header.Get("X-Vault-Token")
	}
	control := http.NewResponseController(w)
	_ = control.SetReadDeadline(time.Now().Add(15 * time.Second)) // a client that has gone needs none
	body, _ := io.ReadAll(io.LimitReader(r.Body, maxLogin))       // a part of one has no token
	_ = control.SetReadDeadline(time.Time{})
	r.Body = io.NopCloser(bytes.NewReader(body))
	var login struct{ JWT string }
	_ = json.Unmarshal(body, &login)
	return strings.TrimSpace(login.JWT)
}
