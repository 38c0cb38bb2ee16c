//go:build linux

package cluster

import (
	"context"
	"net/http"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controlplane/registry"
	"github.com/berth/berth/appliance/internal/lifecycle"
	"github.com/berth/berth/internal/refusal"
)

// This file has the steps that say who can reach a cluster: its port, its keys and its owner's revocation.

// provision gives the instance its subnet, its port and its keys, and has the endpoint listen.
func provision(ctx context.Context, s *scope) (err error) {
	h, in := s.hosted, s.instance
	defer func() { h.ListenErr.Store(&err) }()
	if err := in.Provision(ctx); err != nil {
		if in.Port == 0 {
			s.options.Host.Meter.EvictSpares()
		}
		return err
	}
	if h.Endpoint.Listening() == nil {
		if err := s.options.Credentials.Load(ctx, h.Entry); err != nil {
			return err
		}
	}
	return h.Endpoint.Serve(in.Port, in.Identity)
}

// reloadCredentials follows those that other appliances of the group have issued and revoked.
func reloadCredentials(ctx context.Context, s *scope) error {
	if s.hosted.epoch == 0 {
		return nil
	}
	return s.options.Credentials.Load(ctx, s.hosted.Entry)
}

func refuseRevokedOwner(ctx context.Context, s *scope) (err error) {
	if s.cluster.DeletionTimestamp != nil {
		return nil
	}
	if s.ownerRevoked, err = s.options.Credentials.OwnerRevoked(ctx, s.cluster); s.ownerRevoked {
		s.proxy.Deny()
		s.hosted.Publish(ctx, registry.Event{Kind: registry.OwnerRevoked})
	}
	return err
}

// trackRevocation says in the status whether a revoked owner still has credentials in the cluster.
func trackRevocation(ctx context.Context, s *scope) error {
	switch state := s.instance.State(); {
	case !s.ownerRevoked || state.Starting != nil:
	case state.OwnerErased:
		s.status.set(api.ConditionRevocationPending, false, "Settled", "")
	default:
		s.status.set(api.ConditionRevocationPending, true, "OwnerRevoked", "all requests are refused; the owner's ServiceAccount is deleted when the cluster next starts")
		return s.options.Records.RevokeAll(ctx, s.instance.ID)
	}
	return nil
}

func eraseOwner(ctx context.Context, s *scope, d lifecycle.Decision) error {
	s.pause()
	s.status.report(d, "removing the revoked owner's credentials")
	s.status.requeue(0)
	return s.instance.EraseOwner(ctx, s.cluster.Subject())
}

func halt(s *scope, d lifecycle.Decision) error {
	s.refuse("the cluster is halted, since its identity check failed: its operator must repair it")
	s.hosted.startup.attempts = lifecycle.Attempts{}
	s.status.report(d, s.cluster.Condition(api.ConditionIdentityVerificationFailed).Message)
	return s.hosted.Stop()
}

func repair(ctx context.Context, s *scope) error {
	if s.cluster.DeletionTimestamp != nil {
		return refusal.New(http.StatusConflict, "cluster %s is being deleted", s.cluster.Name)
	}
	s.instance.CancelStart()
	if err := provision(ctx, s); err != nil {
		return err
	}
	if err := s.instance.Repair(ctx, s.cluster.Status.Slot); err != nil {
		return err
	}
	s.status.set(api.ConditionIdentityVerificationFailed, false, "Repaired", "")
	return nil
}
