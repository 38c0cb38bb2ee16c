//go:build linux

package controlplanetest

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controller/controllertest"
	"github.com/berth/berth/appliance/internal/records"
)

// Records is package records in memory. Each change is one step.
type Records struct {
	steps *controllertest.Steps

	mu          sync.Mutex
	instances   map[string]records.Instance
	credentials map[string][]api.Credential
	definitions map[string]records.Definition
	spares      map[string]records.Spare
	restores    map[string]records.Restore
	denied      map[string]bool
}

// NewRecords returns empty ones.
func NewRecords(steps *controllertest.Steps) *Records {
	return &Records{
		steps: steps, instances: map[string]records.Instance{}, credentials: map[string][]api.Credential{}, definitions: map[string]records.Definition{},
		spares: map[string]records.Spare{}, restores: map[string]records.Restore{}, denied: map[string]bool{},
	}
}

func (r *Records) change(edit func()) error {
	return r.steps.Do(func() error {
		r.mu.Lock()
		defer r.mu.Unlock()
		edit()
		return nil
	})
}

func list[T any](r *Records, table map[string]T) (rows []T, _ error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, id := range slices.Sorted(maps.Keys(table)) {
		rows = append(rows, table[id])
	}
	return rows, nil
}

func get[T any](r *Records, table map[string]T, id string) T {
	r.mu.Lock()
	defer r.mu.Unlock()
	return table[id]
}

// Allocate gives out the lowest free number, and the lowest free port.
func (r *Records) Allocate(_ context.Context, id string, from records.Pool) (records.Instance, error) {
	err := r.change(func() {
		all, next := slices.Collect(maps.Values(r.instances)), records.Instance{ID: id, Port: from.Ports.First}
		for slices.ContainsFunc(all, func(i records.Instance) bool { return i.Number == next.Number }) {
			next.Number++
		}
		for slices.ContainsFunc(all, func(i records.Instance) bool { return i.Port == next.Port }) {
			next.Port++
		}
		if r.instances[id].ID == "" && next.Number < from.Subnets {
			r.instances[id] = next
		}
	})
	found := get(r, r.instances, id)
	if err == nil && found.ID == "" {
		err = errors.New("all subnets are in use")
	}
	return found, err
}

// Instance is as in package records.
func (r *Records) Instance(_ context.Context, id string) (records.Instance, error) {
	return get(r, r.instances, id), nil
}

// Instances is as in package records.
func (r *Records) Instances(context.Context) ([]records.Instance, error) { return list(r, r.instances) }

// Advance is as in package records.
func (r *Records) Advance(_ context.Context, instance *records.Instance, step func(*records.Instance)) error {
	next := *instance
	step(&next)
	err := r.change(func() { r.instances[next.ID] = next })
	if err == nil {
		*instance = next
	}
	return err
}

// Abandon is as in package records.
func (r *Records) Abandon(_ context.Context, id string) error {
	return r.change(func() {
		delete(r.definitions, id)
		if instance, ok := r.instances[id]; ok {
			instance.Bootstrapped = false
			r.instances[id] = instance
		}
	})
}

// Release is as in package records.
func (r *Records) Release(_ context.Context, id string) error {
	return r.change(func() {
		delete(r.instances, id)
		delete(r.credentials, id)
		delete(r.definitions, id)
		delete(r.spares, id)
	})
}

// AddCredential is as in package records.
func (r *Records) AddCredential(ctx context.Context, id string, c api.Credential) error {
	return r.ImportCredentials(ctx, id, []api.Credential{c})
}

// ImportCredentials is as in package records.
func (r *Records) ImportCredentials(_ context.Context, id string, credentials []api.Credential) error {
	return r.change(func() { r.credentials[id] = slices.Concat(r.credentials[id], credentials) })
}

// Credentials is as in package records.
func (r *Records) Credentials(_ context.Context, id string) ([]api.Credential, error) {
	return get(r, r.credentials, id), nil
}

// Revoke is as in package records. The empty serial stands for all.
func (r *Records) Revoke(_ context.Context, id, serial string) (revoked api.Credential, err error) {
	err = r.change(func() {
		all := slices.Clone(r.credentials[id])
		for i := range all {
			if serial == "" || all[i].Serial == serial {
				all[i].Revoked = true
				revoked = all[i]
			}
		}
		r.credentials[id] = all
	})
	if err == nil && serial != "" && !revoked.Revoked {
		err = records.ErrNoCredential
	}
	return revoked, err
}

// RevokeAll is as in package records.
func (r *Records) RevokeAll(ctx context.Context, id string) error {
	_, err := r.Revoke(ctx, id, "")
	return err
}

// Deny is as in package records.
func (r *Records) Deny(_ context.Context, subject string) error {
	return r.change(func() { r.denied[subject] = true })
}

// Denied is as in package records.
func (r *Records) Denied(_ context.Context, subject string) (bool, error) {
	return get(r, r.denied, subject), nil
}

// Define is as in package records.
func (r *Records) Define(_ context.Context, id string, cluster *api.Cluster) error {
	return r.change(func() { r.definitions[id] = records.Definition{Instance: id, Cluster: *cluster.DeepCopy()} })
}

// Definition is as in package records.
func (r *Records) Definition(_ context.Context, id string) (found records.Definition, err error) {
	if found = get(r, r.definitions, id); found.Instance == "" {
		err = records.ErrNoOrphan
	}
	return found, err
}

// Definitions is as in package records.
func (r *Records) Definitions(context.Context) ([]records.Definition, error) {
	return list(r, r.definitions)
}

// SetOrphanedAt is as in package records.
func (r *Records) SetOrphanedAt(_ context.Context, id string, at *time.Time) error {
	return r.change(func() {
		definition := r.definitions[id]
		definition.OrphanedAt = at
		r.definitions[id] = definition
	})
}

// AddSpare is as in package records.
func (r *Records) AddSpare(_ context.Context, s records.Spare) error {
	return r.change(func() { r.spares[s.Instance] = s })
}

// Spares is as in package records.
func (r *Records) Spares(context.Context) ([]records.Spare, error) { return list(r, r.spares) }

// DropSpare is as in package records.
func (r *Records) DropSpare(_ context.Context, id string) error {
	return r.change(func() { delete(r.spares, id) })
}

// BeginRestore is as in package records.
func (r *Records) BeginRestore(_ context.Context, s records.Restore) error {
	return r.change(func() { r.restores[s.Instance] = s })
}

// Restores is as in package records.
func (r *Records) Restores(context.Context) ([]records.Restore, error) { return list(r, r.restores) }

// EndRestore is as in package records.
func (r *Records) EndRestore(_ context.Context, id string) error {
	return r.change(func() { delete(r.restores, id) })
}

// Transfer is as in package records.
func (r *Records) Transfer(_ context.Context, s records.Restore) error {
	if get(r, r.instances, s.Instance).ID == "" {
		return records.ErrNoRestore
	}
	return r.change(func() {
		next, old := r.instances[s.Instance], r.instances[s.Replaces]
		if s.Port != 0 && s.Port != next.Port {
			next.Port, old.Port = s.Port, next.Port
			r.instances[s.Instance], r.instances[s.Replaces] = next, old
		}
		r.credentials[s.Instance] = slices.Concat(r.credentials[s.Instance], r.credentials[s.Replaces])
		delete(r.credentials, s.Replaces)
	})
}
