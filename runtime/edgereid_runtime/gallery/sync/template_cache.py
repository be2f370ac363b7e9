"""Caches the templates of recently changed identities, so that a poll transfers only the templates that changed.

Every device receives every change, so on a server this traffic grows with the square of the device count.
"""

from collections import OrderedDict
from collections.abc import Collection

from edgereid_runtime.gallery.storage.reader import Changes, Reader, TemplatesById
from edgereid_runtime.gallery.storage.schema import Template

_MAX_IDENTITIES = 4096


class TemplateCache:
    """Holds the templates of some identities, as of one revision.

    Entries are replaced and never modified. So `load_templates` needs no lock, if its result is discarded whenever
    `update` has run meanwhile.
    """

    def __init__(self) -> None:
        self._templates: OrderedDict[int, dict[int, Template]] = OrderedDict()  # the least recently changed first

    def load_templates(self, reader: Reader, identity_ids: Collection[int], changes: Changes) -> TemplatesById:
        """Returns the current templates of `identity_ids`. `changes` leads from the cached revision to `reader`'s."""
        cached = {
            identity_id: dict(templates)
            for identity_id in identity_ids
            if (templates := self._templates.get(identity_id)) is not None and identity_id not in changes.expired_ids
        }
        changed_ids = set()
        for _, identity_id, template_id in changes.log:
            if template_id is not None and identity_id in cached:
                cached[identity_id].pop(template_id, None)
                changed_ids.add(template_id)
        loaded = reader.load_templates(set(identity_ids) - cached.keys(), changed_ids)
        for identity_id, templates in cached.items():
            loaded[identity_id] = dict(sorted((templates | loaded[identity_id]).items()))
        return {identity_id: loaded[identity_id] for identity_id in identity_ids}

    def update(self, changes: Changes, templates: TemplatesById) -> None:
        """Advances to the revision after `changes`. It caches `templates`, and evicts each other changed identity."""
        for identity_id in changes.expired_ids.union(row[1] for row in changes.log):
            self._templates.pop(identity_id, None)
        self._templates.update(templates)
        while len(self._templates) > _MAX_IDENTITIES:
            self._templates.popitem(last=False)
