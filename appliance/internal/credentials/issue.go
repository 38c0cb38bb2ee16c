//go:build linux

package credentials

import (
	"cmp"
	"context"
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

// Issue returns a new kubeconfig for a cluster's owner. With a ttl of zero it lasts until it is revoked.
func (s *Service) Issue(ctx context.Context, key types.NamespacedName, ttl time.Duration) (api.Kubeconfig, error) {
	ctx, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	for {
		cluster, entry, listening, err := s.waitForEndpoint(ctx, key)
		if err != nil {
			return api.Kubeconfig{}, err
		}
		issued, err := s.issue(ctx, cluster, entry, listening, ttl)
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

func (s *Service) issue(ctx context.Context, cluster *api.Cluster, entry *registry.Entry, listening *apiproxy.Listening, ttl time.Duration) (issued api.Kubeconfig, err error) {
	if revoked, err := s.OwnerRevoked(ctx, cluster); err != nil || revoked {
		return issued, cmp.Or(err, refusal.New(http.StatusConflict, "the owner of cluster %s was revoked", cluster.Name))
	}
	record := api.Credential{Subject: cluster.Subject(), CreatedAt: time.Now()}
	leaf := pki.Leaf{Name: record.Subject, Groups: []string{kube.OwnersGroup}, NotAfter: pki.Forever()}
	if ttl != 0 {
		leaf.NotAfter = record.CreatedAt.Add(ttl).Truncate(time.Second)
		record.NotAfter = &leaf.NotAfter
	}
	pair, err := listening.Identity.UserCA.Issue(leaf)
	if err != nil {
		return issued, err
	}
	record.Serial = pki.Serial(pair.Cert)
	server := s.Endpoints.URL(cluster.HostLabel(), listening.Port)
	text, err := pki.Kubeconfig{Name: cluster.Name, Server: server, ServerCA: listening.Identity.ServerCA, Client: pair}.Marshal()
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
	owner, err := identity.ClientCA.Issue(pki.Leaf{Name: cluster.Subject(), Groups: []string{kube.OwnersGroup}, NotAfter: time.Now().Add(ownerLifetime)})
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
