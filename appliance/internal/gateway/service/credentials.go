//go:build linux

package service

import (
	"context"
	"errors"
	"net/http"
	"regexp"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/tenant"
	"github.com/berth/berth/components/atproto/xrpc"
	"github.com/berth/berth/components/pki"
	"github.com/berth/berth/internal/refusal"
)

// The bounds of a kubeconfig's lifetime, in seconds.
const (
	minTTL     = 60
	defaultTTL = 8 * 60 * 60
	maxTTL     = 24 * 60 * 60
)

// lifetimeOf returns zero for a kubeconfig that lasts until it is revoked.
func lifetimeOf(in tenant.KubeconfigInput) (time.Duration, error) {
	switch ttl := in.TTLSeconds; {
	case ttl == nil && !in.NoExpiry:
		return defaultTTL * time.Second, nil
	case ttl == nil || *ttl == 0:
		return 0, nil
	case in.NoExpiry:
		return 0, xrpc.Invalid("give either noExpiry or ttlSeconds")
	case *ttl < minTTL || *ttl > maxTTL:
		return 0, xrpc.Invalid("ttlSeconds is from %d to %d, or 0 to last until it is revoked", minTTL, maxTTL)
	default:
		return time.Duration(*ttl) * time.Second, nil
	}
}

// serving returns nil if a cluster is Ready or asleep, or is out of memory, where its owner needs a way in to delete objects.
func serving(c *api.Cluster) error {
	switch phase := phaseOf(c); {
	case phase == api.PhaseReady:
		return nil
	case phase == api.PhaseUnavailable && c.IsRunning() && c.Condition(api.ConditionReady).Reason == api.ReasonOutOfMemory:
		return nil
	case phase == api.PhaseDraining:
		return draining(c.Name)
	case phase == api.PhaseInitializing:
		return initializing(c.Name)
	case !c.IsRunning():
		return refusal.Named(http.StatusConflict, "ClusterNotRunning", "cluster %s is stopped: start it first", c.Name)
	}
	return unavailable("cluster %s did not start (%s): start it again, or tell the operator", c.Name, c.Condition(api.ConditionReady).Reason)
}

// GetKubeconfig issues a kubeconfig. It makes a cluster that is absent, and starts none.
func (s *Service) GetKubeconfig(ctx context.Context, caller Caller, in tenant.KubeconfigInput) (tenant.Kubeconfig, error) {
	request := api.KubeconfigRequest{User: in.User, Role: in.Role}
	if err := request.Check(); err != nil {
		return tenant.Kubeconfig{}, xrpc.Invalid("%v", err)
	}
	ttl, err := lifetimeOf(in)
	if err == nil {
		err = s.CheckDeny(ctx, caller.DID)
	}
	if err != nil {
		return tenant.Kubeconfig{}, err
	}
	if left := time.Until(caller.Token.ExpiresAt); caller.scoped() && (ttl == 0 || ttl > left) {
		ttl = max(left, time.Second)
	}
	c, err := s.find(ctx, caller, in.Name)
	if isNotFound(err) {
		c, err = s.create(ctx, caller, in.Name, func(*api.Cluster) error { return nil })
	}
	if err == nil {
		err = serving(c)
	}
	if err != nil {
		return tenant.Kubeconfig{}, err
	}
	request.TTLSeconds = int64(ttl.Seconds())
	issued, err := s.Clusters.Issue(ctx, client.ObjectKeyFromObject(c), request)
	if refused := refusal.As(err); refused != nil && refused.Status == http.StatusConflict {
		err = xrpc.Forbidden("%v", err)
	}
	return tenant.Kubeconfig{Kubeconfig: issued.Kubeconfig, Instance: c.Status.Instance, Serial: issued.Serial}, err
}

// ListKubeconfigs returns the records of a cluster's kubeconfigs, revoked ones too.
func (s *Service) ListKubeconfigs(ctx context.Context, caller Caller, in tenant.Named) (tenant.Credentials, error) {
	out := tenant.Credentials{Kubeconfigs: []tenant.Credential{}}
	c, err := s.find(ctx, caller, in.Name)
	if err != nil {
		return out, err
	}
	found, err := s.Records.Credentials(ctx, c.Status.Instance)
	for _, record := range found {
		shown := tenant.Credential{Serial: record.Serial, CreatedAt: stamp(record.CreatedAt), NotAfter: stamp(pki.Forever()), NoExpiry: true, Revoked: record.Revoked}
		if record.Role != "" {
			shown.User, shown.Role = record.Subject, record.Role
		}
		if record.NotAfter != nil {
			shown.NotAfter, shown.NoExpiry = stamp(*record.NotAfter), false
		}
		if record.RevokedAt != nil {
			shown.RevokedAt = stamp(*record.RevokedAt)
		}
		out.Kubeconfigs = append(out.Kubeconfigs, shown)
	}
	return out, err
}

// RevokeKubeconfig ends one kubeconfig and its open requests.
func (s *Service) RevokeKubeconfig(ctx context.Context, caller Caller, in tenant.RevokeInput) (tenant.Revoked, error) {
	serial := strings.ToLower(in.Serial)
	if ok, _ := regexp.MatchString(`^[0-9a-f]{1,64}$`, serial); !ok {
		return tenant.Revoked{}, xrpc.Invalid("give the serial in hexadecimal, as listKubeconfigs shows it")
	}
	c, err := s.find(ctx, caller, in.Name)
	if err == nil {
		_, err = s.Clusters.Revoke(ctx, c, serial)
	}
	if errors.Is(err, records.ErrNoCredential) {
		err = refusal.Named(http.StatusNotFound, "KubeconfigNotFound", "cluster %s has no kubeconfig %s", in.Name, serial)
	}
	return tenant.Revoked{Serial: serial, Revoked: true}, err
}

// revokeAll ends the kubeconfigs of all the clusters that a caller has.
func (s *Service) revokeAll(ctx context.Context, caller Caller) error {
	found, err := s.list(ctx, caller)
	for i := range found {
		err = errors.Join(err, s.Clusters.RevokeAll(ctx, &found[i]))
	}
	return err
}

// SignOut ends an account's kubeconfigs, and then its sessions. Its grant stays, since its nodes are released with that.
func (s *Service) SignOut(ctx context.Context, caller Caller) error {
	if err := s.revokeAll(ctx, caller); err != nil {
		return err
	}
	// The second round ends what was issued meanwhile.
	return errors.Join(s.Records.DropSessions(ctx, caller.Token.Gateway, caller.DID), s.revokeAll(ctx, caller))
}

// RevokeIdentity shuts the caller out of all their clusters, for good.
func (s *Service) RevokeIdentity(ctx context.Context, caller Caller, in tenant.IdentityInput) (tenant.Revocations, error) {
	out := tenant.Revocations{Revoked: []tenant.Revocation{}}
	switch {
	case caller.scoped():
		return out, xrpc.Forbidden("a token cannot revoke its account: sign in")
	case in.DID != "" && in.DID != caller.DID:
		return out, xrpc.Forbidden("only your own identity, %s, can be revoked", caller.DID)
	case in.Name != "":
		if _, err := s.find(ctx, caller, in.Name); err != nil {
			return out, err
		}
	}
	if err := s.Clusters.Deny(ctx, caller.DID); err != nil {
		return out, err
	}
	found, err := s.list(ctx, caller)
	for _, c := range found {
		state := api.ConditionRevocationPending
		if c.Condition(api.ConditionRevocationPending).Status == metav1.ConditionFalse {
			state = "Revoked"
		}
		if in.Name == "" || in.Name == c.Name {
			out.Revoked = append(out.Revoked, tenant.Revocation{Name: c.Name, State: state})
		}
	}
	return out, err
}
