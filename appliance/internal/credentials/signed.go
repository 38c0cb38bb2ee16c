//go:build linux

package credentials

import (
	"context"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"net/http"
	"sync"

	certificates "k8s.io/api/certificates/v1"
	"k8s.io/client-go/kubernetes"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controlplane/registry"
	"github.com/berth/berth/appliance/internal/informer"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/internal/channel"
	"github.com/berth/berth/internal/refusal"
)

// Record gives a certificate from a cluster's own signer a record, unless it has one, and tells the proxy.
func (s *Service) Record(ctx context.Context, entry *registry.Entry, cert *x509.Certificate) error {
	record := api.Credential{Serial: pki.Serial(cert), Subject: cert.Subject.CommonName, CreatedAt: cert.NotBefore, NotAfter: &cert.NotAfter, Role: api.RoleCSR}
	if err := s.Records.AddCredential(ctx, entry.Instance.ID, record); errors.Is(err, records.ErrTooManyCredentials) {
		return refusal.New(http.StatusUnauthorized, "the cluster has %d valid certificates from CSRs, which is the limit: revoke some", records.MaxCredentials)
	} else if err != nil {
		return err
	}
	return s.Load(ctx, entry)
}

// Signed records the certificates that clusters sign, so that each can be revoked before its first use. It subscribes to the registry.
type Signed struct {
	Service *Service
	// Client returns the daemon's client for a serving instance.
	Client func(id string) kubernetes.Interface

	// stops has the function that ends each instance's watch.
	stops sync.Map
}

// InstanceChanged implements registry.Subscriber.
func (s *Signed) InstanceChanged(_ context.Context, event registry.Event) error {
	switch id := event.Instance.ID; event.Kind {
	case registry.Serving:
		if _, watched := s.stops.Load(id); !watched && s.Client(id) != nil {
			ctx, stop := context.WithCancel(context.Background())
			s.stops.Store(id, stop)
			go s.watch(ctx, event.Entry, event.Instance.Identity.ClientCA, s.Client(id))
		}
	case registry.Stopping:
		if stop, watched := s.stops.LoadAndDelete(id); watched {
			stop.(context.CancelFunc)()
		}
	}
	return nil
}

func (s *Signed) watch(ctx context.Context, entry *registry.Entry, signer *pki.Pair, client kubernetes.Interface) {
	changed := make(chan struct{}, 1)
	issued := informer.Start(ctx, client.CertificatesV1().CertificateSigningRequests(), func(r *certificates.CertificateSigningRequest) (*x509.Certificate, bool) {
		block, _ := pem.Decode(r.Status.Certificate)
		if block == nil || r.Spec.SignerName != certificates.KubeAPIServerClientSignerName {
			return nil, false
		}
		cert, err := x509.ParseCertificate(block.Bytes)
		return cert, err == nil && cert.CheckSignatureFrom(signer.Cert) == nil
	}, func() { channel.Notify(changed) })
	for recorded := map[string]bool{}; ; {
		select {
		case <-ctx.Done():
			return
		case <-changed:
		}
		now := map[string]bool{}
		// One that is missed here gets its record when it is used.
		for _, cert := range issued.List(new(error)) {
			now[pki.Serial(cert)] = recorded[pki.Serial(cert)] || s.Service.Record(ctx, entry, cert) == nil
		}
		recorded = now
	}
}
