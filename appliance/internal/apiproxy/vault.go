//go:build linux

package apiproxy

import (
	"net/http"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/internal/refusal"
)

// vaultPrefix starts every path of OpenBao's API, and none of Kubernetes'.
const vaultPrefix = "/v1/"

// handler picks the apiserver or the cluster's vault. The vault knows no users, so only a kubeconfig, which is the
// owner's and can be revoked, leads there.
func (p *Proxy) handler(backend *Backend, who caller, r *http.Request) http.Handler {
	switch {
	case p.options.Vault == nil || !strings.HasPrefix(r.URL.Path, vaultPrefix):
		return p.reverseProxy(backend, who)
	case who.serial != "":
		return p.options.Vault
	}
	return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		answer(w, &refusal.Error{Status: http.StatusUnauthorized, Message: "the vault takes only a kubeconfig's certificate: `berth cluster vault` writes one"})
	})
}

// A refusalBody has its message a second time, where OpenBao's client looks for it.
type refusalBody struct {
	metav1.Status
	Errors []string `json:"errors"`
}

func withErrors(status metav1.Status) refusalBody {
	return refusalBody{status, []string{status.Message}}
}
