//go:build linux

package restore

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"strings"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/backup"
	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/appliance/internal/lifecycle"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/kine"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/openbao/server"
)

// A Clone is a new cluster that begins as a copy of one that is here.
type Clone struct {
	Of     *api.Cluster
	Wanted *api.Cluster
}

// Sources are what a clone is copied from.
type Sources interface {
	BackUp(ctx context.Context, cluster *api.Cluster, withVolumes bool, to io.Writer) error
	// Copy gives an instance the loaded images of another.
	Copy(from, to string) error
}

// Clone makes one by way of a backup, which has the original at one instant, and wakes nothing.
func (r *Restorer) Clone(ctx context.Context, c Clone) (*api.Cluster, error) {
	from, to := io.Pipe()
	defer from.Close()
	go func() { to.CloseWithError(r.Sources.BackUp(ctx, c.Of, true, to)) }()
	made, err := r.restore(ctx, from, false, func(m *backup.Manifest) (*plan, error) {
		p, err := newPlan(records.Restore{Instance: controlplane.NewID(), Appliance: r.Finisher.Placement.Appliance, Name: c.Wanted.Name}, "", m)
		if err != nil {
			return nil, err
		}
		return p, p.cloneAs(c, r.Domain)
	})
	if errors.Is(err, kube.ErrLocalVolume) {
		err = conflict("cluster %s cannot be cloned: %v; move that data to a volume of the class %s", c.Of.Name, err, kube.VolumeClass)
	}
	return made, err
}

// fingerprint tells one cluster's keys from another's.
func fingerprint(keys *kube.Identity) string {
	return fmt.Sprintf("%.16x", sha256.Sum256(keys.UserCA.Cert.Raw))
}

// copyWith has the plan make a cluster with other keys than the backup's. If those are nil, it gets new ones.
func (p *plan) copyWith(keys *kube.Identity) (err error) {
	if keys == nil {
		bundle, errMint := kube.MintIdentity(p.Instance)
		if keys, err = kube.ParseIdentity(bundle, p.Instance); errMint != nil || err != nil {
			return fmt.Errorf("make the copy's keys: %w", errors.Join(errMint, err))
		}
	}
	p.copy, p.identity, p.manifest.Credentials = &kube.Copy{From: p.identity, To: keys}, keys, nil
	if p.manifest.VaultKeys != nil {
		p.manifest.VaultKeys, err = server.MarkCopied(p.manifest.VaultKeys)
	}
	return err
}

// restoreAsCopy is copyWith for a cluster that later backups of the original may replace, which a clone is not.
func (p *plan) restoreAsCopy(keys *kube.Identity) error {
	metav1.SetMetaDataAnnotation(&p.wanted.ObjectMeta, api.CopiedAnnotation, fingerprint(p.identity))
	return p.copyWith(keys)
}

// cloneAs has the plan make a clone. domain is the shared port's, or empty.
func (p *plan) cloneAs(c Clone, domain string) error {
	if version := c.Wanted.Spec.Version; version != "" && !api.Matches(version, p.Version) {
		return conflict("cluster %s has Kubernetes %s, and so will its clone: leave the version out, and upgrade the clone", c.Of.Name, p.Version)
	}
	p.wanted = c.Wanted.DeepCopy()
	p.wanted.Finalizers = []string{lifecycle.Finalizer}
	if err := p.copyWith(nil); err != nil {
		return err
	}
	p.imagesOf = c.Of.Status.Instance
	p.copy.Host = func(host string) string {
		first, _, _ := strings.Cut(host, ".")
		if domain == "" || first == "*" {
			return host
		} else if app, inZone := strings.CutSuffix(first, "-"+c.Of.HostLabel()); inZone {
			return app + "-" + p.Instance + "." + domain
		}
		return cloneLabel(first, p.Name) + "." + domain
	}
	return nil
}

// cloneLabel keeps to the 63 bytes of a label.
func cloneLabel(app, clone string) string {
	label := app + "-" + clone
	if len(label) <= validation.DNS1123LabelMaxLength {
		return label
	}
	return fmt.Sprintf("%.54s-%.4x", label, sha256.Sum256([]byte(label)))
}

// objects returns what the new instance stores, and then nil.
func (p *plan) objects(file *backup.Reader) func() (*kine.Object, error) {
	return func() (*kine.Object, error) {
		for {
			o, err := file.Object()
			if o == nil || err != nil {
				return nil, err
			}
			if p.copy != nil {
				if o.Value, err = p.copy.Object(o.Key, o.Value); err != nil {
					return nil, err
				} else if o.Value == nil {
					continue
				}
			}
			return &kine.Object{Key: o.Key, Value: o.Value, Lease: o.Lease}, nil
		}
	}
}
