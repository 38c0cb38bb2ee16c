package controlapi

import (
	"context"
	"slices"
	"sync"

	"k8s.io/apiserver/pkg/admission"
	"k8s.io/apiserver/pkg/authentication/authenticator"

	"k8s.io/apiserver/pkg/authentication/user"
	"k8s.io/apiserver/pkg/authorization/authorizer"
	"k8s.io/apiserver/pkg/server/dynamiccertificates"

	"github.com/berth/berth/components/pki"
)

// The groups that a client certificate may carry.
const (
	// AdminGroup may do everything.
	AdminGroup = user.SystemPrivilegedGroup
	// MonitorGroup may read the metrics, the health endpoints and the daemon's status.
	MonitorGroup = "berth:monitors"
)

const metricsPath = "/metrics"

// Tokens are the bearer tokens that the server takes besides certificates.
type Tokens interface {
	authenticator.Token
	// Allows is asked about each request that no group allows.
	Allows(context.Context, authorizer.Attributes) (bool, error)
}

// validator checks each object that is written.
type validator func(context.Context, admission.Attributes) error

func (validator) Handles(operation admission.Operation) bool {
	return operation == admission.Create || operation == admission.Update
}

func (v validator) Validate(ctx context.Context, a admission.Attributes, _ admission.ObjectInterfaces) error {
	return v(ctx, a)
}

func newAuthorizer(routePrefix string, tokens Tokens) authorizer.Authorizer {
	monitored := []string{metricsPath, "/healthz", "/livez", "/readyz", routePrefix + "/status"}
	return authorizer.AuthorizerFunc(func(ctx context.Context, a authorizer.Attributes) (authorizer.Decision, string, error) {
		groups := a.GetUser().GetGroups()
		// Deleting a definition would delete every object of its kind, and so every cluster.
		if a.GetResource() == "customresourcedefinitions" && !a.IsReadOnly() && a.GetUser().GetName() != user.APIServerUser {
			return authorizer.DecisionDeny, "only the daemon may change CustomResourceDefinitions", nil
		}
		monitors := slices.Contains(groups, MonitorGroup) && a.IsReadOnly() && slices.Contains(monitored, a.GetPath())
		if monitors || slices.Contains(groups, AdminGroup) {
			return authorizer.DecisionAllow, "", nil
		}
		allowed, err := tokens.Allows(ctx, a)
		if allowed {
			return authorizer.DecisionAllow, "", nil
		}
		return authorizer.DecisionDeny, "this needs the admin's kubeconfig", err
	})
}

// servingCertificate is read by the server once a minute, and whenever Renew says so.
type servingCertificate struct {
	*pki.Serving

	mu        sync.Mutex
	listeners []dynamiccertificates.Listener
}

func (*servingCertificate) Name() string { return "control-api" }

func (c *servingCertificate) AddListener(listener dynamiccertificates.Listener) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.listeners = append(c.listeners, listener)
}

// CurrentCertKeyContent returns nothing on a failure, for which the server keeps its last certificate and logs.
func (c *servingCertificate) CurrentCertKeyContent() (cert, key []byte) {
	pair, err := c.Current()
	if err != nil {
		return nil, nil
	}
	return pair.CertPEM(), pki.KeyPEM(pair.Key)
}

// Renew makes the server look at its certificate's names again now.
func (s *Server) Renew() {
	s.certificate.mu.Lock()
	defer s.certificate.mu.Unlock()
	for _, listener := range s.certificate.listeners {
		listener.Enqueue()
	}
}
