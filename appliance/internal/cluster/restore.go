//go:build linux

package cluster

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/backup"
	"github.com/berth/berth/appliance/internal/backup/target"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kine"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/vault"
)

// roomFactor is the disk that a restore takes for each byte of the backup: the table, its indexes and PostgreSQL's log.
const roomFactor = 3

// Restore makes a cluster from a backup, or replaces the data of the one with that name. If owner is set, it must be the backup's.
// deleteVolumes allows it to destroy the volumes on rented nodes that the backup does not know.
//
// It checks the whole file, and fills a new instance that nothing uses yet. One write of the Cluster then commits it. Before
// that write a failure or a crash changes nothing, and after it the cluster's next pass does the rest: see takeRestored.
func (r *Reconciler) Restore(ctx context.Context, name, owner string, deleteVolumes bool, from io.Reader) (*api.Cluster, error) {
	file, err := r.spool()
	if err != nil {
		return nil, err
	}
	defer file.Close()
	manifest, size, err := backup.Verify(io.TeeReader(from, target.Sparing(file, r.stateDir())))
	if errors.Is(err, backup.ErrInvalid) {
		return nil, apierrors.NewBadRequest(err.Error())
	} else if err != nil {
		return nil, fmt.Errorf("receive the backup: %w", err)
	}
	s, err := r.planRestore(ctx, name, owner, manifest)
	if err != nil {
		return nil, err
	}
	if s.Replaces != "" && !deleteVolumes {
		if err := s.checkVolumes(ctx, io.NewSectionReader(file, 0, backup.MaxSize+1<<10)); err != nil {
			return nil, err
		}
	}
	if r.Config().Postgres.URL == "" {
		if err := target.Room(r.stateDir(), roomFactor*size); err != nil {
			return nil, fmt.Errorf("the restore needs %d MiB: %w", roomFactor*size>>20+1, err)
		}
	}
	if _, err := r.Programs(ctx, s.Version); err != nil {
		return nil, fmt.Errorf("get the backup's Kubernetes %s: %w", s.Version, err)
	}
	if err := s.carryOut(ctx, io.NewSectionReader(file, 0, backup.MaxSize+1<<10)); err != nil {
		return nil, err
	}
	if err := r.askAnywhere(ctx, s.key(), func(context.Context, *pass) error { return nil }); err != nil {
		return nil, fmt.Errorf("the restore is committed, and the daemon goes on trying to finish it: %w", err)
	}
	restored := new(api.Cluster)
	return restored, r.Objects.Get(ctx, s.key(), restored)
}

// spool returns a file with no name, of which a crash leaves nothing.
func (r *Reconciler) spool() (*os.File, error) {
	file, err := os.CreateTemp(r.stateDir(), ".restore")
	if err != nil {
		return nil, fmt.Errorf("receive the backup: %w", err)
	}
	return file, os.Remove(file.Name())
}

func (s *restore) carryOut(ctx context.Context, file io.Reader) error {
	done, err := s.r.transfers.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer done()
	s.r.transfers.restoring.Store(s.Instance, true)
	defer s.r.transfers.restoring.Delete(s.Instance)
	if err = s.r.Records.BeginRestore(ctx, s.Restore); err == nil {
		err = s.fill(ctx, file)
	}
	if err == nil {
		err = ctx.Err()
	}
	// A client that leaves now must not leave the commit in doubt.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), passTimeout)
	defer cancel()
	if err == nil {
		err = s.commit(ctx, s.r.Objects)
	}
	if err != nil {
		if err := s.r.closeRestore(ctx, s.Restore); err != nil {
			s.r.Log.Warn("what a failed restore made will be removed later", "instance", s.Instance, "err", err)
		}
	}
	return err
}

// fill gives the new instance its data, its keys and its leases.
func (s *restore) fill(ctx context.Context, from io.Reader) error {
	r := s.r
	file, err := backup.NewReader(from)
	if err != nil {
		return err
	}
	known, err := s.newestRevision(ctx)
	if err != nil {
		return err
	}
	err = kine.Load(ctx, r.Postgres, databaseName(s.Instance), known, func() (*kine.Object, error) {
		o, err := file.Object()
		if o == nil || err != nil {
			return nil, err
		}
		return &kine.Object{Key: o.Key, Value: o.Value, Lease: o.Lease}, nil
	})
	if err != nil {
		return err
	}
	if err := r.loadVault(ctx, s.Instance, file); err != nil {
		return err
	}
	bundle, err := s.identity.Rebound(s.Instance)
	if err != nil {
		return err
	}
	if err := errors.Join(r.Vault.Create(ctx, BundlePath(s.Instance), bundle), s.keepCertificates(ctx)); err != nil {
		return err
	}

	// The leases come last, since the sweep takes those for orphans that have been without a Cluster for some minutes.
	lease, err := r.takeLease(ctx, s.Instance)
	for err != nil && r.spares.kept.Load() > 0 && ctx.Err() == nil {
		r.evictSpares()
		time.Sleep(spareDelay)
		lease, err = r.takeLease(ctx, s.Instance)
	}
	if err != nil {
		return err
	}
	sum := sha256.Sum256(bundle)
	err = r.Records.Advance(ctx, &lease, func(i *records.Instance) {
		i.Identity, i.Provisioned, i.Bootstrapped = sum[:], true, s.manifest.Bootstrapped
	})
	if err != nil {
		return err
	}
	return r.Records.ImportCredentials(ctx, s.Instance, s.manifest.Credentials)
}

// newestRevision returns the highest that a client is known to have seen. The store that is replaced may be lost or broken.
func (s *restore) newestRevision(ctx context.Context) (int64, error) {
	if s.Replaces == "" {
		return s.manifest.Revision, nil
	}
	old, err := kine.OpenSnapshot(ctx, s.r.Postgres, databaseName(s.Replaces))
	if postgres.Transient(err) {
		return 0, err
	} else if err != nil {
		return s.manifest.Revision, ctx.Err()
	}
	defer old.Close()
	return max(s.manifest.Revision, old.Revision), nil
}

// keepCertificates saves ordering those of the Ingresses again, whose names stay the same in a replacement.
func (s *restore) keepCertificates(ctx context.Context) error {
	if s.Replaces == "" {
		return nil
	}
	certificates, err := s.r.Vault.Get(ctx, certificatesPath(s.Replaces))
	if errors.Is(err, vault.ErrNotFound) {
		return nil
	} else if err != nil {
		return err
	}
	return s.r.Vault.Create(ctx, certificatesPath(s.Instance), certificates)
}
