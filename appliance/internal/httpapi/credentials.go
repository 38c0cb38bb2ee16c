//go:build linux

package httpapi

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"strings"
	"time"

	"github.com/berth/berth/appliance/internal/citokens"

	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/records"
)

// The bounds of a kubeconfig's lifetime.
const (
	minTTL = time.Minute
	maxTTL = 100 * 365 * 24 * time.Hour
)

// Credentials issues and revokes clusters' kubeconfigs.
type Credentials interface {
	Issue(ctx context.Context, cluster types.NamespacedName, request api.KubeconfigRequest) (api.Kubeconfig, error)
	// Revoke returns records.ErrNoCredential for an unknown serial.
	Revoke(ctx context.Context, cluster *api.Cluster, serial string) (api.Credential, error)
	// Deny shuts an account out of all its clusters.
	Deny(ctx context.Context, account string) error
}

// CredentialRoutes issue, list and revoke kubeconfigs, and revoke accounts.
type CredentialRoutes struct {
	Objects     client.Reader
	Credentials Credentials
	Records     interface {
		Credentials(ctx context.Context, instance string) ([]api.Credential, error)
	}
}

func (c CredentialRoutes) register(mux *http.ServeMux) {
	cluster := func(r *http.Request) (*api.Cluster, error) { return clusterOf(r, c.Objects) }
	mux.Handle("POST "+clusterPath+"/credentials", answer(c.issue))
	mux.Handle("GET "+clusterPath+"/credentials", answerAbout(cluster, c.list))
	mux.Handle("DELETE "+clusterPath+"/credentials/{serial}", answerAbout(cluster, c.revoke))
	mux.Handle("PUT /denies/{did}", action(func(r *http.Request) error {
		if err := api.CheckDID(r.PathValue("did")); err != nil {
			return badRequest("%v", err)
		}
		return c.Credentials.Deny(r.Context(), r.PathValue("did"))
	}))
}

func (c CredentialRoutes) issue(r *http.Request) (api.Kubeconfig, error) {
	var request api.KubeconfigRequest
	if err := readBody(r, &request, `{"ttlSeconds": 3600}`); err != nil {
		return api.Kubeconfig{}, err
	}
	if seconds := request.TTLSeconds; seconds != 0 && (seconds < int64(minTTL.Seconds()) || seconds > int64(maxTTL.Seconds())) {
		return api.Kubeconfig{}, badRequest("a kubeconfig lasts from a minute to 100 years, or with 0 until it is revoked")
	}
	if token, is := citokens.In(r.Context()); is {
		left := max(int64(time.Until(token.ExpiresAt).Seconds()), 1)
		request.TTLSeconds = min(cmp.Or(request.TTLSeconds, left), left)
	}
	return c.Credentials.Issue(r.Context(), keyOf(r), request)
}

func (c CredentialRoutes) list(r *http.Request, cluster *api.Cluster) (api.CredentialList, error) {
	items, err := c.Records.Credentials(r.Context(), cluster.Status.Instance)
	return api.CredentialList{Items: items}, err
}

func (c CredentialRoutes) revoke(r *http.Request, cluster *api.Cluster) (api.Credential, error) {
	// openssl prints a serial in capitals, with colons and leading zeros.
	serial := strings.TrimLeft(strings.ToLower(strings.ReplaceAll(r.PathValue("serial"), ":", "")), "0")
	revoked, err := api.Credential{}, records.ErrNoCredential
	if strings.Trim(serial, "0123456789abcdef") == "" {
		revoked, err = c.Credentials.Revoke(r.Context(), cluster, serial)
	}
	if errors.Is(err, records.ErrNoCredential) {
		err = notFound("cluster %s has no credential %.64q: `berth cluster credentials %[1]s` lists the serials", cluster.Name, r.PathValue("serial"))
	}
	return revoked, err
}
