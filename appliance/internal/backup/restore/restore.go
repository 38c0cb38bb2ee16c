//go:build linux

// Package restore makes clusters from backups.
//
// A Restorer fills a new instance that nothing uses yet. Once it has checked the whole file, one write of the Cluster commits it.
// Before that write a failure or a crash changes nothing, and after it the cluster's next reconcile has a Finisher do the rest.
package restore

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/berth/berth/internal/refusal"

	"golang.org/x/sync/semaphore"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	clientretry "k8s.io/client-go/util/retry"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/backup"
	"github.com/berth/berth/appliance/internal/backup/target"
	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/vault"
	"github.com/berth/berth/internal/sleep"
)

const (
	// roomFactor is the disk that a restore takes for each byte of the backup: the table, its indexes and PostgreSQL's log.
	roomFactor    = 3
	commitTimeout = time.Minute
	// evictionTime is what the pool gets to destroy a spare.
	evictionTime = 2 * time.Second
)

// Records is what restores need of package records.
type Records interface {
	Instance(ctx context.Context, id string) (records.Instance, error)
	BeginRestore(context.Context, records.Restore) error
	Restores(context.Context) ([]records.Restore, error)
	ImportCredentials(ctx context.Context, id string, credentials []api.Credential) error
	Transfer(context.Context, records.Restore) error
	EndRestore(ctx context.Context, id string) error
}

// Nodes is what restores need of package nodes.
type Nodes interface {
	VolumesMissing(ctx context.Context, key types.NamespacedName, inBackup func() (map[string]bool, error)) (api.RentedVolumes, error)
	HandOver(ctx context.Context, key types.NamespacedName, from, to string) error
}

// Restorer takes the steps up to the commit. It is safe for concurrent use.
type Restorer struct {
	Finisher  *Finisher
	Databases Databases
	// Clusters is the controller.
	Clusters interface {
		Sync(context.Context, types.NamespacedName) error
	}
	Sources Sources
	// Domain is the shared port's, or empty.
	Domain   string
	StateDir string
	// Transfers is shared with backups.
	Transfers *semaphore.Weighted
}

// Restore makes a cluster from a backup, or replaces the data of the one with that name.
func (r *Restorer) Restore(ctx context.Context, asked api.RestoreRequest, from io.Reader) (*api.Cluster, error) {
	return r.restore(ctx, from, asked.DeleteVolumes, func(m *backup.Manifest) (*plan, error) { return r.plan(ctx, asked, m) })
}

func (r *Restorer) restore(ctx context.Context, from io.Reader, deleteVolumes bool, planFor func(*backup.Manifest) (*plan, error)) (*api.Cluster, error) {
	// The copy has all but the volumes. It has no name, so a crash leaves nothing of it.
	spool, err := os.CreateTemp(r.StateDir, ".restore")
	if err == nil {
		defer spool.Close()
		err = os.Remove(spool.Name())
	}
	if err != nil {
		return nil, fmt.Errorf("receive the backup: %w", err)
	}
	archive, err := backup.OpenArchive(from)
	if err != nil {
		return nil, notReceived(err)
	}
	manifest, size, err := backup.Verify(io.TeeReader(archive.Cluster, target.KeepingRoom(spool, r.StateDir)))
	if err != nil {
		return nil, notReceived(err)
	}
	reread := func() io.Reader { return io.NewSectionReader(spool, 0, backup.MaxSize+1<<10) }

	f := r.Finisher
	p, err := planFor(manifest)
	if err == nil {
		err = r.checkVolumes(ctx, p, archive.Volumes, deleteVolumes, reread())
	}
	if err != nil {
		return nil, err
	}
	if f.Host.Config().Postgres.URL == "" {
		if err := target.Room(r.StateDir, roomFactor*size); err != nil {
			return nil, fmt.Errorf("the restore needs %d MiB: %w", roomFactor*size>>20+1, err)
		}
	}
	if _, err := f.Host.Programs(ctx, p.Version); err != nil {
		return nil, fmt.Errorf("get the backup's Kubernetes %s: %w", p.Version, err)
	}
	if err := r.fillAndCommit(ctx, p, archive, reread()); err != nil {
		return nil, err
	}
	if err := r.Clusters.Sync(ctx, keyOf(p.Restore)); err != nil {
		return nil, fmt.Errorf("the restore is committed, and the daemon goes on trying to finish it: %w", err)
	}
	restored := new(api.Cluster)
	return restored, f.Objects.Get(ctx, keyOf(p.Restore), restored)
}

func notReceived(err error) error {
	if refused := refusal.As(err); refused != nil {
		return refused // that of a clone's original
	} else if errors.Is(err, backup.ErrInvalid) {
		return apierrors.NewBadRequest(err.Error())
	}
	return fmt.Errorf("receive the backup: %w", err)
}

// plan makes every refusal that it can foresee, and changes nothing.
func (r *Restorer) plan(ctx context.Context, asked api.RestoreRequest, m *backup.Manifest) (*plan, error) {
	f := r.Finisher
	p, err := newPlan(records.Restore{Instance: controlplane.NewID(), Appliance: f.Placement.Appliance, Name: asked.Name}, asked.Owner, m)
	if err != nil {
		return nil, err
	}
	if spec := &p.wanted.Spec; spec.Gateway.Name != "" {
		if err := f.Objects.Get(ctx, client.ObjectKey(spec.Gateway), new(api.Gateway)); apierrors.IsNotFound(err) {
			// With no gateway here, it is a cluster that the operator made for the account.
			spec.Gateway, spec.PublishInfra = api.GatewayRef{}, false
			metav1.SetMetaDataLabel(&p.wanted.ObjectMeta, api.OperatorLabel, "true")
		} else if err != nil {
			return nil, err
		}
	}
	current := new(api.Cluster)
	if err = f.Objects.Get(ctx, keyOf(p.Restore), current); err == nil {
		err = r.planReplacement(ctx, p, current)
	} else if apierrors.IsNotFound(err) {
		err = p.createAs(asked)
	}
	if client.IgnoreNotFound(err) != nil {
		return nil, err
	}
	return p, commit(ctx, client.NewDryRunClient(f.Objects), p)
}

func (r *Restorer) planReplacement(ctx context.Context, p *plan, current *api.Cluster) error {
	id := current.Status.Instance
	var keys *kube.Identity
	if id != "" && !p.tookBackup(current) {
		bundle, err := r.Finisher.Host.Vault.Get(ctx, controlplane.IdentityPath(id))
		if err != nil && !errors.Is(err, vault.ErrNotFound) {
			return err
		}
		if parsed, err := kube.ParseIdentity(bundle, id); err == nil {
			keys = parsed
		}
	}
	if err := p.checkReplacement(current, keys); err != nil {
		return err
	}
	record, err := r.Finisher.Records.Instance(ctx, id)
	p.Replaces, p.Port, p.listedVolumes = id, record.Port, current.Status.Volumes
	return err
}

func (r *Restorer) fillAndCommit(ctx context.Context, p *plan, archive *backup.Archive, file io.Reader) (err error) {
	f := r.Finisher
	f.filling.Store(p.Instance, true)
	defer f.filling.Delete(p.Instance)
	if err = f.Records.BeginRestore(ctx, p.Restore); err == nil {
		if err = importVolumes(f.Volumes.Of(p.Instance).Store, archive); err != nil {
			err = notReceived(err)
		} else {
			err = cmp.Or(r.fill(ctx, p, file), ctx.Err())
		}
	}
	// A client that leaves now must not leave the commit in doubt.
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), commitTimeout)
	defer cancel()
	if err == nil {
		err = commit(ctx, f.Objects, p)
	}
	if err != nil {
		f.cleanUp(ctx, p.Restore)
	}
	return err
}

// fill gives the new instance its databases, its keys and its record.
func (r *Restorer) fill(ctx context.Context, p *plan, from io.Reader) error {
	if err := r.Transfers.Acquire(ctx, 1); err != nil {
		return fmt.Errorf("wait for other backups and restores: %w", err)
	}
	defer r.Transfers.Release(1)
	host := r.Finisher.Host
	file, err := backup.NewReader(from)
	if err == nil {
		err = r.Databases.Load(ctx, p.Restore, file, p.objects(file))
	}
	if err == nil && p.imagesOf != "" {
		err = r.Sources.Copy(p.imagesOf, p.Instance)
	}
	if err != nil {
		return err
	}
	bundle, err := p.identity.Rebound(p.Instance)
	if err != nil {
		return err
	}
	if err := storeKeys(ctx, host.Vault, p, bundle); err != nil {
		return err
	}
	// The record comes last, since package gc destroys an instance whose record has had no Cluster for some minutes.
	record, err := host.Allocate(ctx, p.Instance)
	for err != nil && host.Meter.EvictSpares() && sleep.For(ctx, evictionTime) {
		record, err = host.Allocate(ctx, p.Instance)
	}
	if err != nil {
		return err
	}
	sum := sha256.Sum256(bundle)
	err = host.Records.Advance(ctx, &record, func(i *records.Instance) {
		i.Identity, i.Provisioned, i.Bootstrapped = sum[:], true, p.manifest.Bootstrapped
	})
	if err != nil {
		return err
	}
	return r.Finisher.Records.ImportCredentials(ctx, p.Instance, p.manifest.Credentials)
}

func storeKeys(ctx context.Context, in vault.Vault, p *plan, bundle []byte) error {
	if keys := p.manifest.VaultKeys; keys != nil {
		if err := in.Create(ctx, controlplane.VaultKeysPath(p.Instance), keys); err != nil {
			return err
		}
	}
	if err := in.Create(ctx, controlplane.IdentityPath(p.Instance), bundle); err != nil || p.Replaces == "" {
		return err
	}
	// The Ingresses' names stay the same in a replacement, so their certificates need not be ordered again.
	certificates, err := in.Get(ctx, controlplane.CertificatesPath(p.Replaces))
	if errors.Is(err, vault.ErrNotFound) {
		return nil
	} else if err != nil {
		return err
	}
	return in.Create(ctx, controlplane.CertificatesPath(p.Instance), certificates)
}

// commit is the one write that makes a restore count.
func commit(ctx context.Context, objects client.Client, p *plan) error {
	return clientretry.RetryOnConflict(clientretry.DefaultBackoff, func() error {
		current := new(api.Cluster)
		if err := objects.Get(ctx, keyOf(p.Restore), current); apierrors.IsNotFound(err) && p.Replaces == "" {
			current = nil
		} else if err != nil {
			return err
		}
		next, err := p.committed(current)
		if err != nil {
			return err
		} else if current == nil {
			return objects.Create(ctx, next)
		}
		return objects.Update(ctx, next)
	})
}
