//go:build linux

package credentials

import (
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/rest"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/apiproxy"
	"github.com/berth/berth/appliance/internal/controlplane/registry"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/internal/refusal"
	"github.com/berth/berth/internal/sleep"
)

const (
	ownerLifetime = 10 * time.Minute
	pollInterval  = 20 * time.Millisecond
	// listenRetry outlasts the controller's delay before it tries again to open an endpoint.
	listenRetry = 3 * time.Second
)

// Issue returns a new kubeconfig for a cluster. The caller has checked its lifetime.
func (s *Service) Issue(ctx context.Context, key types.NamespacedName, request api.KubeconfigRequest) (api.Kubeconfig, error) {
	if err := request.Check(); err != nil {
		return api.Kubeconfig{}, refusal.New(http.StatusBadRequest, "%v", err)
	}
	ctx, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	for {
		cluster, entry, listening, err := s.waitForEndpoint(ctx, key)
		if err != nil {
			return api.Kubeconfig{}, err
		}
		issued, err := s.issue(ctx, cluster, entry, listening, request)
		// A restore that was committed meanwhile may have copied the credentials before this one was among them.
		latest := new(api.Cluster)
		if errRead := s.Objects.Get(ctx, key, latest); errRead != nil || latest.Status.Instance == entry.Instance.ID && !restoring(latest) {
			return issued, cmp.Or(err, errRead)
		}
	}
}

func restoring(cluster *api.Cluster) bool { return cluster.Annotations[api.RestoredAnnotation] != "" }

// waitForEndpoint returns at once, unless the cluster is so new that it has no keys or no port yet.
func (s *Service) waitForEndpoint(ctx context.Context, key types.NamespacedName) (*api.Cluster, *registry.Entry, *apiproxy.Listening, error) {
	for began := time.Now(); ; {
		cluster := new(api.Cluster)
		if err := s.Objects.Get(ctx, key, cluster); err != nil {
			return nil, nil, nil, err
		}
		if cluster.DeletionTimestamp != nil {
			return nil, nil, nil, refusal.New(http.StatusConflict, "cluster %s is being deleted", key.Name)
		}
		if entry := s.Registry.Get(cluster.Status.Instance); entry != nil && !restoring(cluster) {
			if listening := entry.Endpoint.Listening(); listening != nil {
				return cluster, entry, listening, nil
			}
			if err := entry.ListenErr.Load(); err != nil && *err != nil && time.Since(began) >= listenRetry {
				return nil, nil, nil, *err
			}
		}
		if !sleep.For(ctx, pollInterval+time.Since(began)/10) {
			return nil, nil, nil, refusal.New(http.StatusConflict, "cluster %s has no keys yet: try again in a moment", key.Name)
		}
	}
}

func (s *Service) issue(ctx context.Context, cluster *api.Cluster, entry *registry.Entry, listening *apiproxy.Listening, request api.KubeconfigRequest) (issued api.Kubeconfig, err error) {
	if revoked, err := s.OwnerRevoked(ctx, cluster); err != nil || revoked {
		return issued, cmp.Or(err, refusal.New(http.StatusConflict, "the owner of cluster %s was revoked", cluster.Name))
	}
	kubeconfig := pki.Kubeconfig{Name: cluster.Name, Server: s.Endpoints.URL(cluster.HostLabel(), listening.Port), ServerCA: listening.Identity.ServerCA}
	if request.OIDC {
		return signInKubeconfig(kubeconfig, cluster)
	}
	record, group := api.Credential{Subject: cmp.Or(request.User, cluster.Subject()), CreatedAt: time.Now()}, kube.OwnersGroup
	if request.User != "" {
		record.Role, group = request.Role, map[api.Role]string{api.RoleView: kube.ViewersGroup, api.RoleEdit: kube.EditorsGroup, api.RoleAdmin: kube.OwnersGroup}[request.Role]
	}
	leaf := pki.Leaf{Name: record.Subject, Groups: []string{group}, NotAfter: pki.Forever()}
	if ttl := time.Duration(request.TTLSeconds) * time.Second; ttl != 0 {
		leaf.NotAfter = record.CreatedAt.Add(ttl).Truncate(time.Second)
		record.NotAfter = &leaf.NotAfter
	}
	pair, err := listening.Identity.UserCA.Issue(leaf)
	if err != nil {
		return issued, err
	}
	record.Serial, kubeconfig.Client = pki.Serial(pair.Cert), pair
	text, err := kubeconfig.Marshal()
	if err != nil {
		return issued, fmt.Errorf("write the kubeconfig: %w", err)
	}
	if err := s.Records.AddCredential(ctx, entry.Instance.ID, record); errors.Is(err, records.ErrTooManyCredentials) {
		return issued, refusal.New(http.StatusConflict, "%v", err)
	} else if err != nil {
		return issued, err
	}
	// Loading all, instead of adding this one, cannot undo a revocation that came in between.
	if err := s.Load(ctx, entry); err != nil {
		return issued, err
	}
	return api.Kubeconfig{Serial: record.Serial, Kubeconfig: string(text)}, s.Placement.Reload(ctx, cluster)
}

// signInKubeconfig has no credential. It runs kubelogin, which gets one from the cluster's provider.
func signInKubeconfig(kubeconfig pki.Kubeconfig, cluster *api.Cluster) (api.Kubeconfig, error) {
	provider := cluster.Spec.OIDC
	if provider == nil {
		return api.Kubeconfig{}, refusal.New(http.StatusConflict, "cluster %s has no OIDC provider: give it one with `berth cluster set %[1]s --oidc-issuer`", cluster.Name)
	}
	kubeconfig.Command = []string{"kubectl", "oidc-login", "get-token", "--oidc-issuer-url=" + provider.Issuer, "--oidc-client-id=" + provider.ClientID}
	if provider.CA != "" {
		kubeconfig.Command = append(kubeconfig.Command, "--certificate-authority-data="+base64.StdEncoding.EncodeToString([]byte(provider.CA)))
	}
	if provider.UsernameClaim == "email" {
		kubeconfig.Command = append(kubeconfig.Command, "--oidc-extra-scope=email")
	}
	text, err := kubeconfig.Marshal()
	return api.Kubeconfig{Kubeconfig: string(text)}, err
}

// AsOwner returns a client configuration with the owner's rights, whose credential is stored nowhere. It leads through the
// API proxy, so a request wakes the cluster, and a revocation or a stop applies as to any other.
func (s *Service) AsOwner(cluster *api.Cluster) (*rest.Config, error) {
	var listening *apiproxy.Listening
	if entry := s.Registry.Get(cluster.Status.Instance); entry != nil {
		listening = entry.Endpoint.Listening()
	}
	if listening == nil {
		return nil, errors.New("the cluster's port is not open")
	}
	identity := listening.Identity
	owner, err := identity.ServerCA.Issue(pki.Leaf{Name: cluster.Subject(), Groups: []string{kube.OwnersGroup}, NotAfter: time.Now().Add(ownerLifetime)})
	if err != nil {
		return nil, err
	}
	host := s.Endpoints.Config().Network.Bind
	if bind := net.ParseIP(host); bind == nil || bind.IsUnspecified() {
		host = "127.0.0.1"
	}
	return &rest.Config{
		Host: "https://" + net.JoinHostPort(host, strconv.Itoa(listening.Port)), QPS: -1, UserAgent: "berth-gateway", WarningHandler: rest.NoWarnings{},
		TLSClientConfig: rest.TLSClientConfig{CAData: identity.ServerCA.CertPEM(), CertData: owner.CertPEM(), KeyData: pki.KeyPEM(owner.Key)},
	}, nil
}
