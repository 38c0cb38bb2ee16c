//go:build linux

package cluster

import (
	"errors"
	"net"
	"strconv"
	"time"

	"k8s.io/client-go/rest"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/pki"
)

const ownerLifetime = 10 * time.Minute

// AsOwner returns a way into a cluster with its owner's rights, whose credential is stored nowhere. It leads through the
// front, so a request wakes the cluster, and a deny or a stop applies as to any other.
func (r *Reconciler) AsOwner(cluster *api.Cluster) (*rest.Config, error) {
	var identity *kube.Identity
	var port int
	r.withInstance(cluster, func(in *instance) {
		in.admission.Lock()
		defer in.admission.Unlock()
		if in.front != nil || in.relay != nil {
			identity, port = in.identity, in.port
		}
	})
	if identity == nil {
		return nil, errors.New("the cluster's front is not open")
	}
	owner, err := identity.ClientCA.Issue(pki.Leaf{Name: cluster.Subject(), Groups: []string{kube.OwnersGroup}, NotAfter: time.Now().Add(ownerLifetime)})
	if err != nil {
		return nil, err
	}
	host := r.Config().Network.Bind
	if bind := net.ParseIP(host); bind == nil || bind.IsUnspecified() {
		host = "127.0.0.1"
	}
	return &rest.Config{
		Host: "https://" + net.JoinHostPort(host, strconv.Itoa(port)), QPS: -1, UserAgent: "berth-gateway", WarningHandler: rest.NoWarnings{},
		TLSClientConfig: rest.TLSClientConfig{CAData: identity.ServerCA.CertPEM(), CertData: owner.CertPEM(), KeyData: pki.KeyPEM(owner.Key)},
	}, nil
}
